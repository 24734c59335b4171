"""How runs are ranked, paged and put into words, alike on the pages and in the terminal."""
