/* Kernels whose loops carry state from element to element. The first argument is the result. */

/* Check indices, and count negative ones from the end. The report is whether one failed, and which. */
KILN_KERNEL(kiln_bound) {
  int64_t *restrict out = arg[0].p, *report = arg[2].p;
  const int64_t *restrict in = arg[1].p, count = arg[3].i, length = arg[4].i;
  int64_t failed = 0;
  for (int64_t i = 0; i < count; i++) {
    out[i] = in[i] < 0 ? in[i] + length : in[i];
    failed |= (uint64_t)out[i] >= (uint64_t)length;
  }
  report[0] = failed, report[1] = 0;
  for (int64_t i = count - 1; failed && i >= 0; i--)
    if ((uint64_t)out[i] >= (uint64_t)length) report[1] = in[i];
}

KILN_KERNEL(kiln_nonzero) {
  int64_t *out = arg[0].p, *report = arg[2].p, found = 0;
  const uint8_t *mask = arg[1].p;
  for (int64_t i = 0; i < arg[3].i; i++) {
    out[found] = i;
    found += mask[i] != 0;
  }
  *report = found;
}
