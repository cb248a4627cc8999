"""From a matrix to the wheels, tests and CI jobs that it implies. Nothing here installs."""
