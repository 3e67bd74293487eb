"Measurements behind the performance page; `make bench` runs them"
