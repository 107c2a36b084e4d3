cmake_minimum_required(VERSION 3.25)
project(paged_decode LANGUAGES CXX)

find_package(rapt REQUIRED)

add_executable(paged_decode paged_decode.cc)
target_link_libraries(paged_decode PRIVATE rapt::rapt)

# Rapt needs none of this, but the example allocates GPU memory itself.
if(rapt_CUDA)
  target_compile_definitions(paged_decode PRIVATE WITH_CUDA)
  target_link_libraries(paged_decode PRIVATE CUDA::cudart_static)
endif()
