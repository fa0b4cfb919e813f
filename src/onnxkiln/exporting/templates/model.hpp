// The model "$name" for C++17, exported by onnxkiln. Compile $name.c as C and link with it.
// $name.h lists the inputs and outputs.
//
//   kiln::$name::Session session;
//   auto result = session.infer(values);             // a vector, where its size decides the shape
//   auto other = session.infer({pointer, {2, 3}});   // a pointer or a vector, with a shape
//   session.infer_into(values, result);              // into memory that is there already

#ifndef KILN_MODEL_${name}_HPP
#define KILN_MODEL_${name}_HPP

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <initializer_list>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "$name.h"

namespace kiln::$name {

using Shape = std::vector<int64_t>;

struct Error : std::runtime_error {
  Error(int code, const std::string &message) : std::runtime_error(message), status(code) {}
  int status;  // KILN_BAD_ARGUMENT, KILN_BAD_OPERAND, KILN_OUT_OF_MEMORY or KILN_FULL
};

template <class T>
struct Tensor {
  std::vector<T> data;
  Shape shape;

  operator std::vector<T>() && { return std::move(data); }
};

// An argument of `infer`. It refers to the caller's elements, and copies none.
template <class T>
class Input {
 public:
  Input(const std::vector<T> &data) : data_(data.data()), size_(data.size()) {}
  Input(const std::vector<T> &data, const Shape &shape) : Input(data) { set_shape(shape); }
  Input(const std::vector<T> &data, std::initializer_list<int64_t> shape) : Input(data) { set_shape(shape); }
  Input(const T *data, const Shape &shape) : data_(data) { set_shape(shape); }
  Input(const T *data, std::initializer_list<int64_t> shape) : data_(data) { set_shape(shape); }
  Input(const T *data) : data_(data) {}  // where the model fixes the shape
  Input(const Tensor<T> &tensor) : Input(tensor.data, tensor.shape) {}

 private:
  friend class Session;

  template <class Lengths>
  void set_shape(const Lengths &shape) {
    rank_ = shape.size();
    std::copy_n(shape.begin(), std::min(shape.size(), shape_.size()), shape_.begin());
  }

  // `declared` has -1 for each free axis.
  kiln_tensor bind(const char *name, std::initializer_list<int64_t> declared) const {
    const auto fail = [&](const std::string &why) {
      return Error(KILN_BAD_ARGUMENT, "the input '" + std::string(name) + "' " + why);
    };
    const size_t rank = declared.size();
    if (rank_ && *rank_ != rank)
      throw fail("has " + std::to_string(*rank_) + " axes; expected " + std::to_string(rank));
    kiln_tensor tensor{const_cast<T *>(data_), {}};
    int64_t *const end = std::copy_n(rank_ ? shape_.data() : declared.begin(), rank, tensor.shape);
    if (int64_t *const free = std::find(tensor.shape, end, -1); !rank_ && free != end) {
      *free = 1;
      const int64_t rest = count(tensor, rank);
      if (!size_ || rest <= 0) throw fail("needs a shape, because its size does not decide one");
      *free = static_cast<int64_t>(*size_) / rest;
    }
    const int64_t size = count(tensor, rank);
    if (size < 0) throw fail("has a negative or an enormous length");
    if (size_ && *size_ != static_cast<uint64_t>(size))
      throw fail("has " + std::to_string(*size_) + " elements, which does not fit its shape");
    return tensor;
  }

  // -1 if a length is negative or the product overflows.
  static int64_t count(const kiln_tensor &tensor, size_t rank) {
    int64_t product = 1;
    for (size_t axis = 0; axis < rank; axis++) {
      const int64_t length = tensor.shape[axis];
      const bool large = (product | length) > INT32_MAX;  // or else the slow division is not needed
      if (length < 0 || (large && length > 0 && product > INT64_MAX / length)) return -1;
      product *= length;
    }
    return product;
  }

  const T *data_;
  std::optional<size_t> size_, rank_;
  std::array<int64_t, KILN_MAX_RANK> shape_{};
};

// Where `infer_into` puts a result: a tensor, which is resized, or a buffer with room for so many elements.
template <class T>
class Output {
 public:
  Output(Tensor<T> &tensor) : tensor_(&tensor), data_(tensor.data.data()), room_(tensor.data.capacity()) {}
  Output(T *data, size_t room) : data_(data), room_(room) {}

 private:
  friend class Session;

  // Take the output's shape once that is known, and its elements if they are somewhere else.
  size_t fit(kiln_tensor &output, size_t rank, int64_t count) const {
    const size_t size = static_cast<size_t>(std::max<int64_t>(count, 0));
    if (tensor_) {
      tensor_->shape.assign(output.shape, output.shape + rank);
      tensor_->data.resize(size);
    } else if (count < 0) {
      throw Error(KILN_BAD_ARGUMENT, "an output whose shape depends on data needs a Tensor, not a buffer");
    } else if (size > room_) {
      const std::string counts = std::to_string(size) + " elements, and its buffer has room for ";
      throw Error(KILN_BAD_ARGUMENT, "an output has " + counts + std::to_string(room_));
    }
    T *const data = tensor_ ? tensor_->data.data() : data_;
    if (output.data && output.data != data) std::copy_n(static_cast<const T *>(output.data), size, data);
    output.data = data;
    return size;
  }

  bool overlaps(const void *other, size_t bytes) const {
    const auto a = reinterpret_cast<uintptr_t>(data_), b = reinterpret_cast<uintptr_t>(other);
    return room_ && bytes && a < b + bytes && b < a + room_ * sizeof(T);
  }

  Tensor<T> *tensor_ = nullptr;
  T *data_;
  size_t room_;
};

// One thread at a time may use a session. Give each thread a copy.
class Session {
 public:
  using Sizes = std::array<size_t, ${name}_OUTPUT_COUNT>;

  // By default the weights, if they have a file, are looked for in the working directory.
  explicit Session(const std::string &weights_path = ${name}_WEIGHTS_SIZE ? "$name.weights" : "") {
    if (!weights_path.empty()) {
      std::ifstream file(weights_path, std::ios::binary);
      if (!file) throw Error(KILN_BAD_ARGUMENT, "cannot open the weights file " + weights_path);
      weights_->resize(${name}_WEIGHTS_SIZE / sizeof(Line) + 1);  // with room to notice a file that is too long
      file.read(reinterpret_cast<char *>(weights_->data()), static_cast<std::streamsize>(weights_->size() * sizeof(Line)));
      size_ = static_cast<size_t>(file.gcount());
    }
    start();
  }
  // A copy shares the weights, has working memory of its own, and goes on from the same state.
  Session(const Session &other) : weights_(other.weights_), size_(other.size_) {
    start();$copy_state
  }
  Session &operator=(const Session &) = delete;
  ~Session() { ::${name}_release(&context_); }

  $result infer($parameters) {
    $result results;
    run(bind($input_names), Positions(), $result_outputs);
    return results;
  }

  // It allocates only where a tensor, or the working memory, must grow. Returns each output's number of elements.
  Sizes infer_into($all_parameters) {
    const Inputs inputs = bind($input_names);
    check_apart(inputs, $output_names);
    return run(inputs, Positions(), $output_names);
  }

  // Put the carried values, if there are any, back to their first ones.
  void reset() { ::${name}_reset(&context_); }

  // For the C functions, such as those that get and set the state.
  kiln_context *context() { return &context_; }

 private:
  using Inputs = std::array<kiln_tensor, ${name}_INPUT_COUNT>;
  using Positions = std::make_index_sequence<${name}_OUTPUT_COUNT>;

  struct alignas(64) Line {
    char bytes[64];
  };

  void start() {
    check(::${name}_init(&context_, weights_->data(), size_));
    if constexpr ($draws) {  // whether a random operator has no seed
      std::random_device entropy;
      context_.seed = uint64_t{entropy()} << 32 | entropy();
    }
#ifdef ${name}_STATE_SIZE
    context_.state = allocate(state_, context_.state_size = ${name}_STATE_SIZE);
#ifdef ${name}_WORKSPACE_SIZE
    allocate(workspace_, context_.workspace_size = ${name}_WORKSPACE_SIZE);
#endif
#endif
  }

  static Line *allocate(std::unique_ptr<Line[]> &memory, size_t bytes) {
    memory.reset(new Line[bytes / sizeof(Line) + 1]);
    return memory.get();
  }

  static Inputs bind($parameters) { return {$inputs}; }

  template <class... T>
  static void check_apart(const Inputs &inputs, const Output<T> &...outputs) {
    constexpr std::array<size_t, ${name}_INPUT_COUNT> ranks{$input_ranks}, item_sizes{$item_sizes};
    const auto users = [&](const void *data, size_t bytes) { return (outputs.overlaps(data, bytes) + ... + 0); };
    bool overlap = ((users(outputs.data_, outputs.room_ * sizeof(T)) > 1) || ...);
    const auto owners = [&](const void *tensor) { return ((tensor && tensor == outputs.tensor_) + ... + 0); };
    overlap |= ((owners(outputs.tensor_) > 1) || ...);
    for (size_t i = 0; i != inputs.size(); i++) {
      const auto count = static_cast<size_t>(Input<char>::count(inputs[i], ranks[i]));
      overlap |= users(inputs[i].data, count * item_sizes[i]) > 0;
    }
    if (overlap) throw Error(KILN_BAD_ARGUMENT, "an output shares its memory with an input or another output");
  }

  void plan(const Inputs &inputs) {
    size_t bytes = 0;
    check(::${name}_plan(&context_, inputs.data(), outputs_.data(), &bytes));
    if (workspace_) context_.workspace = bytes <= context_.workspace_size ? workspace_.get() : nullptr;
    is_planned_ = $is_fixed;  // whether every call has the same shapes
  }

  template <class... T, size_t... I>
  Sizes run(const Inputs &inputs, std::index_sequence<I...>, const Output<T> &...results) {
    constexpr size_t ranks[] = {$ranks};
    if (!is_planned_) plan(inputs);
    for (kiln_tensor &output : outputs_) output.data = nullptr;
    (results.fit(outputs_[I], ranks[I], Input<T>::count(outputs_[I], ranks[I])), ...);
    check(::${name}_run(&context_, inputs.data(), outputs_.data()));
    return {results.fit(outputs_[I], ranks[I], Input<T>::count(outputs_[I], ranks[I]))...};
  }

  void check(int status) const {
    if (status != KILN_OK) throw Error(status, context_.message);
  }

  std::shared_ptr<std::vector<Line>> weights_ = std::make_shared<std::vector<Line>>();
  size_t size_ = 0;
  std::unique_ptr<Line[]> state_, workspace_;
  std::vector<kiln_tensor> outputs_ = std::vector<kiln_tensor>(${name}_OUTPUT_COUNT);
  bool is_planned_ = false;
  kiln_context context_{};
};

}  // namespace kiln::$name

#endif
