"""Tests of the memory traffic that is counted from a program's HLO text."""

from jaxrestore.analysis.traffic import count_bytes_moved


def test_count_bytes_moved_counts_iterations_and_only_accessed_slices():
    program = """
%take (p: f32[5,8], i: s32[]) -> f32[1,8] {
  %p = f32[5,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %s = f32[1,8]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,8}
}
%body (x: f32[5,8]) -> bf16[8] {
  %x = f32[5,8]{1,0} parameter(0)
  %n = s32[] constant(0)
  %row = f32[1,8]{1,0} fusion(%x, %n), kind=kLoop, calls=%take
  ROOT %y = bf16[8]{0} custom-call(%row), custom_call_target="any"
}
ENTRY %main (a: f32[5,8]) -> f32[5,8] {
  %a = f32[5,8]{1,0} parameter(0)
  %w = f32[5,8]{1,0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %c = f32[5,8]{1,0} copy(%w)
}
"""
    assert count_bytes_moved(program) == 5 * ((32 + 4 + 32) + (32 + 16)) + 2 * 160
