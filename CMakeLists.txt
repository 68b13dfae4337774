cmake_minimum_required(VERSION 3.20)
project(otelprof LANGUAGES CXX)

option(OTELPROF_WERROR "Treat compiler warnings as errors" OFF)
set(OTELPROF_SANITIZE "" CACHE STRING "Sanitizers for the native tests, as for -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # A prefetch for writing takes the line from the drain thread's core. Older processors ignore it.
  add_compile_options(-mprfchw)
endif()
add_compile_options(-fno-plt)
if(OTELPROF_WERROR)
  add_compile_options(-Werror)
endif()
if(OTELPROF_SANITIZE)
  add_compile_options(-fsanitize=${OTELPROF_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${OTELPROF_SANITIZE})
endif()

# The core knows neither Python nor torch.
find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS
     native/record/*.cpp native/pace/*.cpp native/convert/*.cpp native/otlp/*.cpp native/live/*.cpp
     native/channel/*.cpp native/kineto/*.cpp native/cupti/*.cpp)
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC native)
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings.cpp native/python/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native DESTINATION otelprof)
  install(DIRECTORY native/probe DESTINATION otelprof)
  install(FILES packaging/otelprof.pth packaging/otelprof.start DESTINATION .)
else()
  file(GLOB test_sources CONFIGURE_DEPENDS native/tests/*.cpp)
  # The doubles are found by name at run time, and some linkers drop a library that nothing calls.
  add_link_options(-Wl,--no-as-needed)
  add_executable(native_tests ${test_sources})
  # The driver's double is in the same library as CUPTI's, and each is found by its own name.
  add_library(cupti SHARED tests/support/cupti_double.cpp tests/support/driver_double.cpp)
  target_include_directories(cupti PRIVATE native)
  target_compile_options(cupti PRIVATE -Wno-conversion)
  set_target_properties(cupti PROPERTIES SOVERSION 13 CXX_VISIBILITY_PRESET default)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(cuda SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
  set_target_properties(cuda PROPERTIES SOVERSION 1)
  target_link_libraries(cuda PUBLIC cupti)
  target_link_libraries(native_tests PRIVATE core cuda)
  # The tests are built three times, and the standard headers are most of each build.
  target_precompile_headers(core PRIVATE <algorithm> <chrono> <condition_variable> <deque> <functional> <map> <memory>
                            <mutex> <optional> <random> <sstream> <string> <thread> <unordered_map> <variant> <vector>)
  target_precompile_headers(native_tests PRIVATE $<TARGET_PROPERTY:core,PRECOMPILE_HEADERS>)
endif()
