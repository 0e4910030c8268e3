# Uses the LibTorch of an earlier find_package(Torch), or else the one inside Python's torch package.
# That package's own CMake files would ask for the CUDA toolkit, which training on CPUs does not need.

if(TARGET ripstop::libtorch)
  set(ripstop_libtorch_FOUND TRUE)
  return()
endif()

if(TARGET torch)
  set(_ripstop_torch_libraries torch)
  set(_ripstop_torch_headers "")
else()
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    OUTPUT_VARIABLE _ripstop_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT EXISTS "${_ripstop_torch}/lib/libtorch_cpu.so")
    set(ripstop_NOT_FOUND_MESSAGE
        "There is no LibTorch. Call find_package(Torch) first, or set Python_EXECUTABLE to a Python that has torch.")
    return()
  endif()
  set(_ripstop_torch_libraries "${_ripstop_torch}/lib/libtorch_cpu.so" "${_ripstop_torch}/lib/libc10.so")
  set(_ripstop_torch_headers "${_ripstop_torch}/include" "${_ripstop_torch}/include/torch/csrc/api/include")
endif()

add_library(ripstop::libtorch INTERFACE IMPORTED)
target_link_libraries(ripstop::libtorch INTERFACE ripstop::ripstop ${_ripstop_torch_libraries})
target_include_directories(ripstop::libtorch INTERFACE ${_ripstop_torch_headers})
set(ripstop_libtorch_FOUND TRUE)
