cmake_minimum_required(VERSION 3.22)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(ripstop VERSION ${version} LANGUAGES CXX)

option(RIPSTOP_BUILD_TESTS "Build the C++ tests" OFF)
set(RIPSTOP_SANITIZERS "" CACHE STRING "The value of -fsanitize=, if any")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()

if(RIPSTOP_SANITIZERS)
  add_compile_options(-fsanitize=${RIPSTOP_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${RIPSTOP_SANITIZERS})
  # GCC warns that TSan ignores Asio's fences. That could only add reports, never hide one.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

if(SKBUILD)
  include(cmake/PythonBuildRequirements.cmake)
endif()
include(cmake/UnityByDirectory.cmake)
find_package(Boost 1.81 CONFIG REQUIRED)
find_package(fmt 9 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto SSL)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(ripstop_core STATIC ${core_sources})
unity_by_directory(ripstop_core)
set_source_files_properties(src/base/boost_json.cpp src/net/websocket.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(ripstop_core PROPERTIES EXPORT_NAME ripstop OUTPUT_NAME ripstop)
add_library(ripstop::ripstop ALIAS ripstop_core)
target_compile_features(ripstop_core PUBLIC cxx_std_20)
target_link_libraries(ripstop_core PUBLIC $<BUILD_INTERFACE:ripstop_internals> OpenSSL::SSL
                                          Threads::Threads)

# What the sources of this tree need. The installed headers need none of it.
add_library(ripstop_internals INTERFACE)
target_include_directories(ripstop_internals INTERFACE include src)
target_link_libraries(ripstop_internals INTERFACE Boost::headers fmt::fmt-header-only)
# A fused multiply-add rounds once instead of twice, so contraction would make the bits of a sum
# depend on the instruction set. These come after the user's flags, and so overrule them.
target_compile_options(ripstop_internals INTERFACE -fno-fast-math -ffp-contract=off -fopenmp-simd
                                                   -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees overlapping copies in `"text" + std::string`, where there are none.
  target_compile_options(ripstop_internals INTERFACE -Wno-restrict)
endif()
# A square root that must set errno is not vectorised. Its result is the same.
target_compile_options(ripstop_internals INTERFACE -fno-math-errno)

if(SKBUILD)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
  unity_by_directory(_core)
  target_link_libraries(_core PRIVATE ripstop_core)
  install(TARGETS _core LIBRARY DESTINATION ripstop)
else()
  include(cmake/Install.cmake)
endif()

if(RIPSTOP_BUILD_TESTS)
  enable_testing()
  find_package(GTest CONFIG REQUIRED)
  include(GoogleTest)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(ripstop_tests ${test_sources})
  unity_by_directory(ripstop_tests)
  file(GLOB simulation_sources tests/cpp/simulation_*.cpp)
  set_source_files_properties(${simulation_sources} PROPERTIES UNITY_GROUP simulation)
  file(GLOB federated_sources tests/cpp/federated_*.cpp)
  set_source_files_properties(${federated_sources} PROPERTIES UNITY_GROUP federated)
  target_link_libraries(ripstop_tests PRIVATE ripstop_core GTest::gmock_main)
  add_executable(fit_line tests/cpp/programs/fit_line.cpp)
  target_link_libraries(fit_line PRIVATE ripstop_core)
  add_dependencies(ripstop_tests fit_line)
  target_compile_definitions(ripstop_tests PRIVATE RIPSTOP_FIT_LINE="$<TARGET_FILE:fit_line>")
  add_executable(coordinator_cpu EXCLUDE_FROM_ALL benchmarks/coordinator_cpu.cpp)
  target_link_libraries(coordinator_cpu PRIVATE ripstop_core)
  # Optimising GoogleTest's macros takes longer than running them.
  target_compile_options(ripstop_tests PRIVATE -O1)
  add_subdirectory(tests/fuzz)
  gtest_discover_tests(ripstop_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
endif()
