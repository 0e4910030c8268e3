# Builds the example against an installed Ripstop and the LibTorch inside Python's torch package.
cmake_minimum_required(VERSION 3.22)
project(fashion_mnist LANGUAGES CXX)

find_package(ripstop REQUIRED COMPONENTS libtorch)
find_package(ZLIB REQUIRED)

add_executable(fashion_mnist fashion_mnist.cpp)
target_link_libraries(fashion_mnist PRIVATE ripstop::libtorch ZLIB::ZLIB)
