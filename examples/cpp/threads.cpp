// Read a batch of images on several threads. Each has a copy of the session, and the copies share the weights.

#include <future>
#include <iostream>
#include <random>

#include "digits.hpp"

constexpr int threads = 4, images_each = 250, pixels = 8 * 8;

int main() try {
  std::vector<float> images(threads * images_each * pixels);
  std::mt19937 random;
  for (float &pixel : images) pixel = static_cast<float>(random() % 17);

  kiln::digits::Session session;
  std::vector<std::future<std::vector<float>>> parts;
  for (int thread = 0; thread < threads; thread++) {
    const float *first = &images[thread * images_each * pixels];
    parts.push_back(std::async(std::launch::async, [own = session, first]() mutable -> std::vector<float> {
      return own.infer({first, {images_each, 8, 8}});
    }));
  }

  std::vector<float> probabilities;
  for (auto &part : parts)
    for (float probability : part.get()) probabilities.push_back(probability);
  const bool agree = probabilities == session.infer(images).data;
  std::cout << threads << " threads " << (agree ? "agree" : "disagree") << " with one\n";
  return agree ? 0 : 1;
} catch (const kiln::digits::Error &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
