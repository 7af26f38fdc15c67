// A test program is a set of scenes, and its first argument names the one to play.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(3)
#define FAILS(call, error) \
  if (cudaError_t got = (call); got != error) \
    fprintf(stderr, "line %d: %s gave %s\n", __LINE__, #call, cudaGetErrorName(got)), exit(3)
#define OK(call) FAILS(call, cudaSuccess)

static struct Scene {
  const char *name;
  void (*play)(char **);
} scenes[64];
static int scene_count;

#define SCENE(name)                                              \
  static void name(char **);                                     \
  static Scene entered_##name = scenes[scene_count++] = {#name, name}; \
  static void name(char **arguments)

// Scenes that are joined by "+" are played in turn, each on a device that has been reset.
int main(int, char **arguments) {
  for (char *name = strtok(arguments[1], "+"); name; name = strtok(nullptr, "+")) {
    int number = 0;
    while (number < scene_count && strcmp(scenes[number].name, name)) ++number;
    EXPECT(number < scene_count);
    scenes[number].play(arguments + 2);
    printf("played %s\n", name);
    OK(cudaDeviceReset());
    cudaGetLastError();
  }
}

template <class T = int>
T *device_array(size_t count) {
  T *pointer;
  OK(cudaMalloc(&pointer, count * sizeof(T)));
  return pointer;
}

template <class T>
T fetch(const T *pointer) {
  T value;
  OK(cudaMemcpy(&value, pointer, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

inline cudaStream_t new_stream(unsigned flags = 0) {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, flags));
  return stream;
}

inline cudaEvent_t recorded(cudaStream_t stream, unsigned flags = 0) {
  cudaEvent_t event;
  OK(cudaEventCreateWithFlags(&event, flags));
  OK(cudaEventRecord(event, stream));
  return event;
}
