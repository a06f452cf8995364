"""The rules that `SimplifyGraph` and `RecognizeComposites` apply. See `passes.peephole`."""
