# Most of the time that a source takes to compile goes into the headers of Boost, fmt and the
# standard library. So a target's sources are compiled as one unit for each directory, which is
# about three times as fast. Names in their anonymous namespaces must therefore differ.

option(RIPSTOP_UNITY "Compile the sources of each directory as one unit" ON)

function(unity_by_directory target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RIPSTOP_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(GET directory FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
