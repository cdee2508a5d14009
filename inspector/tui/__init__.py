"""The terminal user interface, built on Textual.

Imports go one way: `app`, `screens`, `widgets`, `models`, and then the other modules of this
package.
"""
