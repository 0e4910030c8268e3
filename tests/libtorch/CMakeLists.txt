# A user's project: it sees only what `cmake --install` has installed.
cmake_minimum_required(VERSION 3.23)
project(libtorch_tests LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

add_subdirectory(../../examples/cpp example)

find_package(ripstop REQUIRED COMPONENTS libtorch)
add_executable(cases cases.cpp)
target_link_libraries(cases PRIVATE ripstop::libtorch)
# An installed package counts as a system library, whose headers get no warnings and no clang-tidy.
set_target_properties(ripstop::ripstop PROPERTIES IMPORTED_NO_SYSTEM ON)
