# Finds what pyproject.toml lists as build requirements: nanobind, and the wheels of Boost and fmt.
# Only the headers of those two are used, so the installed module does not need them.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

foreach(wheel IN ITEMS cmeel-boost cmeel-fmt)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('${wheel}').locate_file('cmeel.prefix'))"
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # Without the wheel, the system's copy is found instead.
  list(PREPEND CMAKE_PREFIX_PATH ${prefix})
endforeach()
