"""Probes fitted on one data set or layer, and tested on another."""
