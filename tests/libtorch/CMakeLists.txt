# A user's project: it sees only what `cmake --install` has installed.
cmake_minimum_required(VERSION 3.23)
project(libtorch_tests LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

add_subdirectory(../../examples/cpp example)

find_package(ripstop REQUIRED COMPONENTS libtorch)
# The manual's program is compiled into this one, which saves reading LibTorch's headers once more.
set(manual "${CMAKE_CURRENT_SOURCE_DIR}/../../docs/cpp.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${manual}")
file(READ "${manual}" page)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${page}")
string(REPLACE "int main()" "int manuals_main()" program "${CMAKE_MATCH_1}")
file(CONFIGURE OUTPUT manual.inc CONTENT "${program}" @ONLY)

add_executable(cases cases.cpp)
target_include_directories(cases PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(cases PRIVATE ripstop::libtorch)
# An installed package counts as a system library, whose headers get no warnings and no clang-tidy.
set_target_properties(ripstop::ripstop PROPERTIES IMPORTED_NO_SYSTEM ON)
