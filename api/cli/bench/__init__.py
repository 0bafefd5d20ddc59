"""`omnistage bench`: loads a pipeline or a server, and says where the time goes."""
