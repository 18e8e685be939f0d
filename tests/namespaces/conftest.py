# Only a path on the command line, as in `make test-namespaces`, collects this.
collect_ignore = ["test_deployment.py"]
