from mesonic._core import launch as launch
