# The C++ package: the static library, its headers, and what find_package(rapt) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(rapt::rapt ALIAS rapt)

set(component COMPONENT cpp)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)  # keeps it out of the wheel
endif()
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version "${CMAKE_CUDA_COMPILER_VERSION}")

configure_file(${CMAKE_CURRENT_LIST_DIR}/rapt-config.cmake.in package/rapt-config.cmake @ONLY)
write_basic_package_version_file(package/rapt-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS rapt EXPORT rapt-targets ARCHIVE ${component} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/rapt TYPE INCLUDE ${component})
install(EXPORT rapt-targets NAMESPACE rapt:: DESTINATION ${package_dir} ${component})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir} ${component})
