# onnxkiln compile examples/digits.onnx -o build/digits
# cmake -S examples/cpp -B build/cpp -DMODELS=$PWD/build/digits
# cmake --build build/cpp && build/cpp/threads

cmake_minimum_required(VERSION 3.16)
project(threads CXX)
find_package(Threads REQUIRED)

add_subdirectory("${MODELS}" models)
add_executable(threads threads.cpp)
target_compile_features(threads PRIVATE cxx_std_17)
target_link_libraries(threads PRIVATE kiln::digits Threads::Threads)
