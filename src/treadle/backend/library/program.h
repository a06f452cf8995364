/* The form of the tables that tables.py writes. runtime/program.py says what they mean. */

#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "dltensor.h"

typedef enum { TENSOR, SHAPE, SCALAR, TUPLE, FUNCTION } Kind;

/* What a value must be. A dtype of no lanes, or a count of -1, allows any. */
typedef struct {
  const char *what; /* the words by which an error refers to the value */
  Kind kind;
  DLDataType dtype;
  int count; /* of axes, extents or fields; 1 for a scalar */
} Spec;

typedef struct { int count; const Spec *items; } Specs;
typedef struct { int count; const int64_t *items; } Numbers;

typedef enum {
  RUN, LITERAL, MOVE, CHECK, PACK, FIELD, CALL, TAIL_CALL, RETURN, BRANCH, JUMP,
  SHAPE_OF, SHAPE_TO_TENSOR, TENSOR_TO_SHAPE, COUNT
} Op;

typedef struct {
  Op op;
  Numbers operands, results;
  Numbers spent;   /* the operands that nothing reads later */
  int64_t subject; /* the number of a stretch, weight, counter, field, routine or instruction */
  Spec spec;       /* of what is made or checked */
  Numbers words;   /* of a literal */
} Instruction;

typedef struct {
  int parameters, registers;
  const Instruction *code;
} Routine;

typedef struct { Specs inputs, outputs; } Stretch;

typedef struct {
  const char *message, *where;
  int64_t values[6];
} Fault;

typedef struct {
  int32_t (*plan)(Fault *, const int64_t *words, int64_t *planned);
  int32_t (*run)(Fault *, const int64_t *words, void **pointers, const void *const *weights,
                 void *arena);
} Natives;

/* An extension that the code may use: a bit of CPUID's answer, or of the auxiliary vector. */
typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit;
} Extension;

/* A tensor of the state. Where an axis has a giver, its extent is the number of that input's axis. */
typedef struct {
  Spec spec;
  Numbers extents, givers;
  int initial, axis; /* as a giver, each is -1 if there is none */
} Kept;

typedef struct {
  Specs inputs; /* the caller's, without the state */
  const Routine *routines; /* the first takes the inputs, and gives a flat tuple of the outputs */
  const Stretch *stretches;
  const Natives *natives; /* for each stretch */
  const void *const *weights;
  const Extension *extensions; /* the last has no name */
  int64_t most_depth;
  _Atomic int64_t *counters;
  int kept_count;
  const Kept *kept;
  const char *no_room;
} Program;
