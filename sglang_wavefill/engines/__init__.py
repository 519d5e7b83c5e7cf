"""One package for each serving engine. `registry` is the way in from outside."""
