"""The one writer of tables. `writer.write` hands each table to the module of its format."""
