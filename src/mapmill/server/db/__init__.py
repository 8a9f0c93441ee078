"""The server's database: connections, leader election, tables and migrations."""
