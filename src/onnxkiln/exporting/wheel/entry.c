/* What a wheel looks up in a level's library. It follows the export "model".

   The bridge takes the export's two programs one at a time, as it does a session's, so that no run is planned
   more often than there. */

#include "model.c"

/* Check the weights. Returns what a context must know them by, or NULL with the reason in `message`. */
const char *kiln_open(const void *weights, size_t size, char *message) {
  kiln_context context;
  if (model_init(&context, weights, size) == KILN_OK) return context.weights;
  strcpy(message, context.message);
  return NULL;
}

int kiln_usual(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size) {
  return kiln_first(context, in, out, workspace_size);
}

int kiln_general(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size) {
  return KILN_SECOND(context, in, out, workspace_size);
}

void kiln_model_release(kiln_context *context) { model_release(context); }
