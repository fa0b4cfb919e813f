# python examples/forces/potential.py build/potential
# cmake -S examples/forces -B build/forces -DMODELS=$PWD/build/potential
# cmake --build build/forces && build/forces/simulate

cmake_minimum_required(VERSION 3.16)
project(simulate CXX)

add_subdirectory("${MODELS}" models)
add_executable(simulate simulate.cpp)
target_compile_features(simulate PRIVATE cxx_std_17)
target_link_libraries(simulate PRIVATE kiln::potential)
