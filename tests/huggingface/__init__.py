"""Tests with Hugging Face models and Trainers."""
