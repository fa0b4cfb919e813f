// The model "$name" for C++17, exported by onnxkiln. Compile $name.c as C and link with it.
// $name.h lists the inputs and outputs.
//
//   kiln::$name::Session session;
//   auto result = session.infer(values);             // a vector, where its size decides the shape
//   auto other = session.infer({pointer, {2, 3}});   // a pointer or a vector, with a shape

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
  int status;  // KILN_BAD_ARGUMENT, KILN_BAD_OPERAND or KILN_OUT_OF_MEMORY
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
  Input(const std::vector<T> &data, Shape shape) : data_(data.data()), size_(data.size()), shape_(std::move(shape)) {}
  Input(const T *data, Shape shape) : data_(data), shape_(std::move(shape)) {}
  Input(const T *data) : data_(data) {}  // where the model fixes the shape
  Input(const Tensor<T> &tensor) : Input(tensor.data, tensor.shape) {}

 private:
  friend class Session;

  // `declared` has -1 for each free axis. Nothing is allocated, since that would show in a small model's time.
  kiln_tensor bind(const char *name, std::initializer_list<int64_t> declared) const {
    const auto fail = [&](const std::string &why) {
      return Error(KILN_BAD_ARGUMENT, "the input '" + std::string(name) + "' " + why);
    };
    const size_t rank = declared.size();
    if (shape_ && shape_->size() != rank)
      throw fail("has " + std::to_string(shape_->size()) + " axes; expected " + std::to_string(rank));
    kiln_tensor tensor{const_cast<T *>(data_), {}};
    int64_t *const end = std::copy_n(shape_ ? shape_->data() : declared.begin(), rank, tensor.shape);
    if (int64_t *const free = std::find(tensor.shape, end, -1); !shape_ && free != end) {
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
  std::optional<size_t> size_;
  std::optional<Shape> shape_;
};

// One thread at a time may use a session. Give each thread a copy.
class Session {
 public:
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
  // A copy shares the weights, and has working memory of its own.
  Session(const Session &other) : weights_(other.weights_), size_(other.size_) {
    start();
    $copy_state
  }
  Session &operator=(const Session &) = delete;
  ~Session() { ::${name}_release(&context_); }

  $result infer($parameters) {
    const std::array<kiln_tensor, ${name}_INPUT_COUNT> inputs{$inputs};
    auto results = run<$types>(inputs.data(), std::make_index_sequence<${name}_OUTPUT_COUNT>());
    return $returned;
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  void start() {
    check(::${name}_init(&context_, weights_->data(), size_));
    if constexpr ($draws) {  // whether a random operator has no seed
      std::random_device entropy;
      context_.seed = uint64_t{entropy()} << 32 | entropy();
    }
  }

  template <class... T, size_t... I>
  std::tuple<Tensor<T>...> run(const kiln_tensor *inputs, std::index_sequence<I...>) {
    constexpr size_t ranks[] = {$ranks};
    outputs_.assign(${name}_OUTPUT_COUNT, kiln_tensor{});
    kiln_tensor *outputs = outputs_.data();
    std::tuple<Tensor<T>...> results;
    check(::${name}_plan(&context_, inputs, outputs, nullptr));
    ((outputs[I].data = fit(std::get<I>(results), outputs[I], ranks[I])), ...);
    check(::${name}_run(&context_, inputs, outputs));
    (fit(std::get<I>(results), outputs[I], ranks[I]), ...);
    return results;
  }

  // Give a result its output's shape once that is known, and the elements if they are somewhere else.
  template <class T>
  static T *fit(Tensor<T> &result, const kiln_tensor &output, size_t rank) {
    result.shape.assign(output.shape, output.shape + rank);
    result.data.resize(static_cast<size_t>(std::max<int64_t>(Input<T>::count(output, rank), 0)));
    if (output.data && output.data != result.data.data())
      std::copy_n(static_cast<const T *>(output.data), result.data.size(), result.data.data());
    return result.data.data();
  }

  void check(int status) const {
    if (status != KILN_OK) throw Error(status, context_.message);
  }

  std::shared_ptr<std::vector<Line>> weights_ = std::make_shared<std::vector<Line>>();
  size_t size_ = 0;
  std::vector<kiln_tensor> outputs_;
  kiln_context context_{};
};

}  // namespace kiln::$name

#endif
