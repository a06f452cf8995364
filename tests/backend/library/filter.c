/* Runs model.so on one float32 tensor, whose extents are the arguments, from stdin to stdout. */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static size_t elements(const DLTensor *tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->ndim; axis++) count *= tensor->shape[axis];
  return count;
}

int main(int argc, char **argv) {
  int64_t shape[argc];
  DLTensor input = {NULL, {kDLCPU, 0}, argc - 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  for (int axis = 0; axis < input.ndim; axis++) shape[axis] = atoll(argv[axis + 1]);
  input.data = malloc(elements(&input) * sizeof(float));
  if (fread(input.data, sizeof(float), elements(&input), stdin) != elements(&input)) return 2;

  DLManagedTensor *outputs[MODEL_OUTPUTS];
  const char *error = model_run(&input, outputs);
  free(input.data);
  if (error) return fputs(error, stderr), 1;
  for (int i = 0; i < MODEL_OUTPUTS; i++) {
    DLTensor *output = &outputs[i]->dl_tensor;
    fwrite(output->data, output->dtype.bits / 8, elements(output), stdout);
    outputs[i]->deleter(outputs[i]);
  }
  return 0;
}
