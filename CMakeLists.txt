# Builds granite_swa_kernels._C. setup.py runs this when it finds nvcc.
cmake_minimum_required(VERSION 3.24)
project(granite_swa_kernels LANGUAGES CXX CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# sm_80's code also runs on sm_86 and sm_89. The driver compiles sm_90's PTX for any later GPU that is not listed.
set(architectures 80-real 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real 120-real)
endif()
if(DEFINED ENV{CUDAARCHS})
  set(architectures $ENV{CUDAARCHS})
endif()

pybind11_add_module(_C NO_EXTRAS csrc/binding.cpp csrc/launch.cu)
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static
                                    CUDA_STANDARD 17 CXX_STANDARD 17)
target_include_directories(_C PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
