from stubborn._C import device_name as device_name
