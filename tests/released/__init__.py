"""What version 0.1.0 promised. The data files here were written by that version; never write them anew."""
