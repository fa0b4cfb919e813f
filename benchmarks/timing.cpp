// Times one generator's code for exported.py, which defines the generator's name and OUTPUT_SIZE.
//
//   ./timing INPUT OUTPUT    reads and writes raw float32, and prints the median seconds for a call

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <vector>

#if defined(ONNXKILN)
#include "model.hpp"
struct Model {
  kiln::model::Session session;
  std::vector<float> infer(const float *input) { return session.infer(input); }
};
#elif defined(SOFIE)
#include "model.hxx"
using Model = SOFIE_model::Session;
#elif defined(EMX)
extern "C" void model(const float *input, float *output);
struct Model {
  std::vector<float> output = std::vector<float>(OUTPUT_SIZE);
  const std::vector<float> &infer(const float *input) {
    model(input, output.data());
    return output;
  }
};
#endif

static double seconds(Model &model, const float *input, long calls) {
  const auto began = std::chrono::steady_clock::now();
  for (long call = 0; call < calls; call++) {
    const auto &output = model.infer(input);
    // The optimiser must assume that the output is read and the input is changed.
    asm volatile("" : : "r"(output.data()), "r"(input) : "memory");
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

static double median_seconds(Model &model, const float *input) {
  long calls = 1;
  // Reading the clock must not count beside the calls.
  while (std::min(seconds(model, input, calls), seconds(model, input, calls)) < 1e-3) calls *= 2;
  std::vector<double> times;
  for (double spent = 0; times.size() < 3 || spent < 0.06; spent += times.back())
    times.push_back(seconds(model, input, calls));
  std::sort(times.begin(), times.end());
  return times[times.size() / 2] / calls;
}

int main(int count, char **arguments) {
  if (count != 3) return 2;
  std::vector<float> input(std::filesystem::file_size(arguments[1]) / sizeof(float));
  std::ifstream(arguments[1], std::ios::binary)
      .read(reinterpret_cast<char *>(input.data()), input.size() * sizeof(float));

  Model model;
  std::printf("%.6e\n", median_seconds(model, input.data()));

  // Taken last, so that state left over from earlier calls would show.
  const auto &output = model.infer(input.data());
  std::ofstream(arguments[2], std::ios::binary)
      .write(reinterpret_cast<const char *>(output.data()), output.size() * sizeof(float));
}
