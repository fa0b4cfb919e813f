# Builds every model that onnxkiln has exported to this folder. For a model NAME:
#
#   add_subdirectory(this/folder)
#   target_link_libraries(your_program PRIVATE kiln::NAME)
#
# A harness becomes the program NAME, with NAME.weights beside it.

cmake_minimum_required(VERSION 3.16)
project(onnxkiln_models C)

option(KILN_NATIVE "Use every instruction of this CPU. The result may not run on another." ON)

include(CheckCCompilerFlag)
if(KILN_NATIVE AND NOT CMAKE_CROSSCOMPILING)
  check_c_compiler_flag(-march=native KILN_HAS_MARCH_NATIVE)
endif()

file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.h)
foreach(header IN LISTS headers)
  get_filename_component(name "${header}" NAME_WLE)
  set(base "${CMAKE_CURRENT_SOURCE_DIR}/${name}")
  file(STRINGS "${header}" guard REGEX "^#define KILN_MODEL_[A-Za-z0-9_]+_H$")
  if(NOT guard OR NOT EXISTS "${base}.c")
    continue()
  endif()

  add_library(kiln_${name} "${base}.c")
  add_library(kiln::${name} ALIAS kiln_${name})
  set_target_properties(kiln_${name} PROPERTIES OUTPUT_NAME ${name} C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
  target_include_directories(kiln_${name} INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
  # Kernels are optimised in a debug build too: their speed depends on inlining and unrolling.
  target_compile_options(kiln_${name} PRIVATE -O2 -fwrapv -fno-math-errno -fno-fast-math)
  if(KILN_NATIVE AND KILN_HAS_MARCH_NATIVE)
    target_compile_options(kiln_${name} PRIVATE -march=native)
  endif()
  if(UNIX)
    target_link_libraries(kiln_${name} PUBLIC m)
  endif()
  file(STRINGS "${header}" threaded REGEX "^#define ${name}_THREADS ([2-9]|[0-9][0-9])$")
  if(threaded)
    find_package(Threads REQUIRED)
    target_link_libraries(kiln_${name} PUBLIC Threads::Threads)
  endif()

  if(EXISTS "${base}_main.c")
    add_executable(kiln-${name}-harness "${base}_main.c")
    set_target_properties(kiln-${name}-harness PROPERTIES OUTPUT_NAME ${name} C_STANDARD 11)
    target_link_libraries(kiln-${name}-harness PRIVATE kiln::${name})
    if(EXISTS "${base}.weights")
      configure_file("${base}.weights" "${name}.weights" COPYONLY)
    endif()
  endif()
endforeach()
