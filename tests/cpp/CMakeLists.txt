include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  UPDATE_DISCONNECTED ON  # only the first build needs a network
  FIND_PACKAGE_ARGS)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

add_executable(rapt_tests
  api_test.cc blocks_test.cc mix_test.cc number_test.cc overlap_test.cc planner_test.cc request_test.cc softmax_test.cc
  sparse_test.cc trace_test.cc tuning_test.cc)
target_include_directories(rapt_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rapt_tests PRIVATE rapt GTest::gtest_main)
target_compile_options(rapt_tests PRIVATE -O1)  # they take longer to compile than to run

include(GoogleTest)
if(RAPT_UNIT_TESTS)
  gtest_discover_tests(rapt_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
else()
  set_target_properties(rapt_tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(RAPT_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(rapt_cuda_tests cuda_test.cc dispatch_test.cc)
  target_include_directories(rapt_cuda_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(rapt_cuda_tests PRIVATE rapt GTest::gtest_main CUDA::cudart_static)
  gtest_discover_tests(rapt_cuda_tests DISCOVERY_MODE PRE_TEST TEST_FILTER Capture.*:Dispatch.*)

  # The CUDA runtime takes this for the driver.
  add_library(old_driver SHARED old_driver.cc)
  set_target_properties(old_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/old_driver)
  add_test(NAME OldDriver.IsNamedAsTheCause
    COMMAND rapt_cuda_tests --gtest_also_run_disabled_tests --gtest_filter=DISABLED_OldDriver.*)
  set_tests_properties(OldDriver.IsNamedAsTheCause PROPERTIES ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:old_driver>
                       PASS_REGULAR_EXPRESSION "PASSED  . 1 test")
endif()

foreach(isa IN ITEMS avx2 avx512)
  if(TARGET rapt_cpu_${isa})
    add_test(NAME CpuKernel.SharesNoCode/${isa}
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} -DOBJECT=$<TARGET_OBJECTS:rapt_cpu_${isa}>
              -P ${CMAKE_CURRENT_SOURCE_DIR}/shares_no_code.cmake)
  endif()
endforeach()

set(example_dir ${PROJECT_SOURCE_DIR}/examples/cpp)
add_test(NAME Package.BuildsAndRunsTheExample
  COMMAND ${CMAKE_COMMAND} -DBUILD_DIR=${PROJECT_BINARY_DIR} -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/installed_example
          -DEXAMPLE_DIR=${example_dir} -DCOMPILER=${CMAKE_CXX_COMPILER} "-DFLAGS=${CMAKE_CXX_FLAGS} ${sanitizers}"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_example.cmake)

# Never built: it puts the example into compile_commands.json, where clang-tidy finds it.
add_library(linted_example OBJECT EXCLUDE_FROM_ALL ${example_dir}/paged_decode.cc)
target_link_libraries(linted_example PRIVATE rapt::rapt)
if(RAPT_CUDA)
  target_compile_definitions(linted_example PRIVATE WITH_CUDA)
  target_link_libraries(linted_example PRIVATE CUDA::cudart_static)
endif()
