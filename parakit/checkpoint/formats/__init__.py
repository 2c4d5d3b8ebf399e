"""The formats that parakit reads and writes."""
