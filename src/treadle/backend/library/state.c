/* The tensors that a caller keeps from call to call: runtime/state.py, for a library. */

typedef struct {
  atomic_flag is_busy;
  bool has_run; /* if not, a call that fails leaves no tensor behind, nor its sizes */
  struct {
    Value *tensor;  /* null until a call has made it; no call's ring lists it */
    int64_t length; /* of one that grows */
  } kept[];
} State;

static inline State *new_state(const Program *program) {
  return calloc(1, sizeof(State) + program->kept_count * sizeof(((State *)0)->kept[0]));
}

static void keep(State *state, int k, Value *tensor) {
  if (tensor) unlist(tensor);
  free(state->kept[k].tensor);
  state->kept[k].tensor = tensor;
}

static void reset_state(const Program *program, State *state) {
  if (!state) return;
  for (int k = 0; k < program->kept_count; k++) keep(state, k, NULL);
  state->has_run = false;
}

static Value *zeros(Call *call, Spec spec, const int64_t *extents) {
  Value *tensor = new_tensor(call, spec.dtype, spec.count, extents);
  memset(DATA(tensor), 0, size_in_bytes(spec.dtype, spec.count, extents));
  return tensor;
}

static Value *initial(Call *call, const Kept *kept, Value **inputs) {
  int rank = kept->spec.count;
  int64_t extents[1 + rank];
  for (int axis = 0; axis < rank; axis++) {
    int64_t giver = kept->givers.items[axis], extent = kept->extents.items[axis];
    extents[axis] = giver < 0 ? extent : inputs[giver]->words[extent];
  }
  Value *tensor = zeros(call, kept->spec, extents);
  if (kept->initial >= 0)
    memcpy(DATA(tensor), call->program->weights[kept->initial],
           size_in_bytes(kept->spec.dtype, rank, extents));
  return tensor;
}

/* A copy with twice the room along its axis, or with what the call needs if that is more. */
static Value *grown(Call *call, const Kept *kept, const Value *old, int64_t length) {
  int axis = kept->axis, rank = old->count;
  int64_t extents[rank], room = old->words[axis];
  memcpy(extents, old->words, sizeof extents);
  extents[axis] = call->room_needed > 2 * room ? call->room_needed : 2 * room;
  Value *tensor = zeros(call, kept->spec, extents);
  int64_t row = size_in_bytes(DTYPE(old), rank - axis - 1, extents + axis + 1);
  int64_t lines = length && row ? size_in_bytes((DLDataType){.bits = 8}, axis, extents) : 0;
  for (int64_t i = 0; i < lines; i++)
    memcpy((char *)DATA(tensor) + i * extents[axis] * row, (char *)DATA(old) + i * room * row,
           length * row);
  return tensor;
}

/* Fills in the arguments that follow the caller's `count`. */
static void pass_state(Call *call, State *state, Value **arguments, int count) {
  const Program *program = call->program;
  Value **length = arguments + count + program->kept_count;
  for (int k = 0; k < program->kept_count; k++) {
    const Kept *kept = &program->kept[k];
    Value *tensor = state->kept[k].tensor;
    if (!tensor) {
      keep(state, k, tensor = initial(call, kept, arguments));
      state->kept[k].length = kept->axis < 0 ? 0 : tensor->words[kept->axis];
    }
    if (kept->axis >= 0 && call->room_needed && tensor->words[kept->axis] == call->room_held)
      keep(state, k, tensor = grown(call, kept, tensor, state->kept[k].length));
    Value *view = with_words(new_value(call, TENSOR, DTYPE(tensor), tensor->count, 0), tensor->words);
    arguments[count + k] = borrow(view, DATA(tensor));
    if (kept->axis >= 0)
      *length++ = with_words(new_value(call, SHAPE, INT64, 1, 0), &state->kept[k].length);
  }
}

/* Takes a call's last results. It cannot fail. */
static void update_state(const Program *program, State *state, Value **results) {
  for (int k = 0; k < program->kept_count; k++) {
    if (results[k]->kind == TENSOR) keep(state, k, results[k]);
    else if (results[k]->count) state->kept[k].length = results[k]->words[0];
  }
  state->has_run = true;
}
