/* Embeds a sentence with MiniLM, with no Python. The arguments are the sentence's token ids.
 *
 *   treadle compile hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx -o minilm.so
 *   cc -I. examples/embed.c ./minilm.so -lm -o embed
 *   ./embed 101 7592 2088 102    # "hello world"
 */

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { MOST_TOKENS = 512, WIDTH = 384 };

static DLTensor matrix(int64_t *elements, int64_t shape[2]) {
  return (DLTensor){
      .data = elements, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape};
}

int main(int argc, char **argv) {
  int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], types[MOST_TOKENS] = {0};
  int tokens = argc - 1;
  if (tokens < 1 || tokens > MOST_TOKENS) {
    fprintf(stderr, "usage: embed ID...    (from 1 to %d token ids)\n", MOST_TOKENS);
    return 2;
  }
  for (int i = 0; i < tokens; i++) {
    char *text = argv[i + 1], *end;
    errno = 0;
    ids[i] = strtoll(text, &end, 10);
    mask[i] = 1;
    if (errno || end == text || *end) {
      fprintf(stderr, "error: %s is not a token id\n", text);
      return 2;
    }
  }

  int64_t shape[2] = {1, tokens};
  DLTensor inputs[MINILM_INPUTS] = {matrix(ids, shape), matrix(mask, shape), matrix(types, shape)};
  DLManagedTensor *outputs[MINILM_OUTPUTS];
  const char *error = minilm_run(inputs, outputs);
  if (error) {
    fprintf(stderr, "error: %s\n", error);
    return 1;
  }

  /* The embedding is the direction of the mean of the tokens' vectors. */
  const float *hidden = outputs[0]->dl_tensor.data;
  double sum[WIDTH] = {0}, squares = 0;
  for (int i = 0; i < tokens * WIDTH; i++) sum[i % WIDTH] += hidden[i];
  outputs[0]->deleter(outputs[0]);
  for (int i = 0; i < WIDTH; i++) squares += sum[i] * sum[i];
  for (int i = 0; i < WIDTH; i++) printf("%.6f%c", sum[i] / sqrt(squares), i % 8 < 7 ? ' ' : '\n');
  return 0;
}
