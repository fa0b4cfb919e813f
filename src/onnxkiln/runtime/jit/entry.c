/* What the bridge looks up in a model's library. `model` is the generated function. */

int kiln_model(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size) {
  return model(context, in, out, workspace_size);
}

void kiln_model_release(kiln_context *context) { kiln_release(context); }
