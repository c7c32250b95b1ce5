"""Plans and reads finished captures: the `PROF_*` directories that the vendor's collector writes."""
