"""Source-target examples: drawing them from trees and text, and packing them."""
