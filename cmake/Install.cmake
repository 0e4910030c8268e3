# The package for find_package(ripstop).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ripstop")

install(TARGETS ripstop_core EXPORT ripstopTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/ripstop TYPE INCLUDE)
install(EXPORT ripstopTargets NAMESPACE ripstop:: DESTINATION "${package_dir}")

configure_package_config_file(cmake/ripstopConfig.cmake.in ripstopConfig.cmake
                              INSTALL_DESTINATION "${package_dir}")
# A program that is written against one release builds with every later one.
write_basic_package_version_file(ripstopConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/ripstopConfig.cmake" cmake/ripstopLibTorch.cmake
              "${PROJECT_BINARY_DIR}/ripstopConfigVersion.cmake" DESTINATION "${package_dir}")
