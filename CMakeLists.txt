cmake_minimum_required(VERSION 3.18...4.1)
project(distopt LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "distopt runs on Linux only; on Windows, use WSL.")
endif()

option(DISTOPT_WERROR "Treat compiler warnings as errors" OFF)
set(DISTOPT_SANITIZE "" CACHE STRING "Build the native tests, not the module, with these sanitizers")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_compile_options(options INTERFACE -Wall -Wextra $<$<BOOL:${DISTOPT_WERROR}>:-Werror>)
if(DISTOPT_SANITIZE)
  target_compile_options(options INTERFACE -fsanitize=${DISTOPT_SANITIZE} -fno-sanitize-recover=all)
  # Unrolled kernels with a check on every access take minutes to compile.
  target_compile_options(options INTERFACE -O1 -g1)
  target_link_options(options INTERFACE -fsanitize=${DISTOPT_SANITIZE})
endif()

file(GLOB core_sources CONFIGURE_DEPENDS
     csrc/kernels/*.cpp csrc/transport/*.cpp csrc/collectives/*.cpp csrc/engine/*.cpp)
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC options Threads::Threads ${CMAKE_DL_LIBS})

function(add_kernels instruction_set)
  file(GLOB sources CONFIGURE_DEPENDS csrc/kernels/isa/*.cpp)
  add_library(kernels_${instruction_set} OBJECT ${sources})
  target_link_libraries(kernels_${instruction_set} PRIVATE options)
  target_compile_definitions(kernels_${instruction_set} PRIVATE DISTOPT_ISA=${instruction_set})
  # Without fused multiply-adds, every instruction set rounds alike.
  target_compile_options(kernels_${instruction_set} PRIVATE
                         -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${instruction_set}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
endif()

if(DISTOPT_SANITIZE)
  file(GLOB test_sources CONFIGURE_DEPENDS test/native/*.cpp)
  add_executable(native_tests ${test_sources})
  target_link_libraries(native_tests PRIVATE core)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION distopt)
