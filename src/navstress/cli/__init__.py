"""The command-line interface. Each command is a thin wrapper of a public function."""
