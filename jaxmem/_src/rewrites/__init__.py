"""The remedies, one to a folder. `maps/` holds the batching that jaxmem's own maps use.

Every rewrite keeps these rules, or its gradient is wrong.

Custom rules
- In code that will be differentiated, a custom rule is never inlined. It is traced, and rewritten
  as its function is. An axis that a rule couples is not tiled, and passes of a Python loop are
  rolled together only if their rules are the same. JAX's own `logsumexp` and `softmax` may be
  inlined, since their bodies have the same derivatives.
- A `custom_vjp` need not be linear, so it never gets its cotangent in parts: not from two regions,
  not from each tile, and not from a second run under a second derivative.
- Under `grad(vmap(f))`, a `custom_vjp` on an unmapped value sees the sum over the batch. So a loop
  that holds one is batched before it gets its schedule, and an unmapped result stays unmapped.
- A backward pass of our own is a `custom_jvp` whose tangent is a linear primitive, because a
  `custom_vjp` would lose forward mode.

Zeros. JAX skips a derivative that it knows to be zero. A real zero in its place gives NaN where the
slope is infinite.
- What is left over from whole blocks or tiles runs on its own, and is not padded.
- A step past a loop's end is skipped by a `cond`. Under `vmap`, an element that has ended repeats
  its last step, and one that takes no step borrows the operands of one that does.

Precision. A sum that a rewrite splits is as accurate as the plain program's: see
`autodiff/precision.py`.

The rest
- Code with side effects is never computed twice. Only our own loops and maps repeat `jax.debug`
  calls, as `jax.checkpoint` does.
- An array that is compared with its own maximum is computed only once, and a tiled maximum counts
  its ties.
- Under `shard_map`, all devices reverse a `while_loop` in step, because each step sums the gradient
  of what they share.
"""
