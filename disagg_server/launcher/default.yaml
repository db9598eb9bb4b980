# What `disagg-server up` runs when it is given no config. It picks the workers' ports.
hostname: localhost
port: 8000
context_servers:
  num_instances: 1
generation_servers:
  num_instances: 1
