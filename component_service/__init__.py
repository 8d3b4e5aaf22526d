"""The component service, which stores component trees and their history."""
