add_library(fake_cuda SHARED fake_driver/contexts.cpp fake_driver/kernels.cpp fake_driver/memory.cpp
                             fake_driver/sharing.cpp fake_driver/streams.cpp)
shardwire_test_options(fake_cuda)
target_compile_options(fake_cuda PRIVATE -O2 -fno-strict-aliasing)
target_include_directories(fake_cuda PRIVATE ${PROJECT_BINARY_DIR}/include/base
                                             ${PROJECT_BINARY_DIR}/include/tensor
                                             ${PROJECT_BINARY_DIR}/include/transport)
target_include_directories(fake_cuda SYSTEM PRIVATE ${SHARDWIRE_CUDA_ROOT}/include)
set(double ${PROJECT_BINARY_DIR}/tests/fake_cuda)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                           LIBRARY_OUTPUT_DIRECTORY ${double})

shardwire_add_test_program(gpu_test
  SOURCES copies_test.cpp costs_test.cpp deltas_test.cpp digests_test.cpp remap_test.cpp
          routes_test.cpp sleep_test.cpp stalls_test.cpp tables_test.cpp weights_test.cpp
  LIBRARIES fake_verbs table_crew)
add_dependencies(gpu_test agent fake_cuda)
add_dependencies(conformance_test fake_cuda)

# The plain runs take a real driver, or skip.
add_test(NAME gpu_test_on_the_double COMMAND gpu_test --gtest_brief=1)
add_test(NAME conformance_test_on_the_double COMMAND conformance_test --gtest_brief=1 --gtest_filter=*gpu*)
set_tests_properties(gpu_test_on_the_double conformance_test_on_the_double PROPERTIES
  TIMEOUT 600 ENVIRONMENT "LD_LIBRARY_PATH=${double};SHARDWIRE_TEST_REQUIRE=gpu")
