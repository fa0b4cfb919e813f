// Move atoms of unit mass by the velocity Verlet method. Energy is conserved only if the forces are right.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>

#include "potential.hpp"

constexpr int atoms = 27, steps = 2000;
constexpr float dt = 0.002f;

int main() {
  std::vector<float> positions(atoms * 3), velocities(atoms * 3);
  std::mt19937 random;
  for (float &x : positions) x = static_cast<float>(random() % 4000) / 1000;

  kiln::potential::Session session;
  auto [energy, gradient] = session.infer(positions);
  const double start = energy.data[0];
  double drift = 0, most_kinetic = 0;
  for (int step = 0; step < steps; step++) {
    for (size_t i = 0; i < positions.size(); i++) {
      velocities[i] -= dt / 2 * gradient.data[i];
      positions[i] += dt * velocities[i];
    }
    std::tie(energy, gradient) = session.infer(positions);
    double kinetic = 0;
    for (size_t i = 0; i < positions.size(); i++) {
      velocities[i] -= dt / 2 * gradient.data[i];
      kinetic += velocities[i] * velocities[i] / 2;
    }
    most_kinetic = std::max(most_kinetic, kinetic);
    drift = std::max(drift, std::abs(energy.data[0] + kinetic - start));
  }

  const bool is_conserved = drift < 1e-3 * most_kinetic;
  std::cout << "the kinetic energy reached " << most_kinetic << ", and the total moved by " << drift << '\n'
            << (is_conserved ? "energy is conserved\n" : "energy is not conserved\n");
  return is_conserved ? 0 : 1;
}
