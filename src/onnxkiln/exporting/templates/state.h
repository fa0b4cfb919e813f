
/* Copy a carried value out, by its index. If value->data is NULL, this only sets value->shape. Otherwise
   value->shape must be that shape. */
int ${name}_get_state(kiln_context *context, int index, kiln_tensor *value);

/* Replace a carried value with a copy of this one. */
int ${name}_set_state(kiln_context *context, int index, const kiln_tensor *value);

/* Make a context go on from where another is. If that fails, it is reset. */
int ${name}_copy_state(kiln_context *context, const kiln_context *from);
