"""The demangler's helper process."""

from tasktap.sources.feed.demangler import demangle_names


def test_demangle_names_leaves_an_exponentially_expanding_name_mangled():
    back_references = "".join(f"S0_IS{digit}_S{digit}_E" for digit in "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    expanding_name = f"_Z1f1A1BIS_S_E{back_references}".encode()
    names = [b"_Z1av", expanding_name, b"plain", b"_Z1bv"]
    assert demangle_names(names, 100) == [b"a()", expanding_name, b"plain", b"b()"]
    assert demangle_names([expanding_name] * 400, 100) == [expanding_name] * 400
    assert demangle_names([expanding_name[:80].rpartition(b"E")[0] + b"E"], 20) == [b"f(A, B<A, A>, B<B<A,"]
