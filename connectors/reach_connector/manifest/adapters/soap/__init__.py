"""The SOAP adapter. It needs the `soap` extra."""
